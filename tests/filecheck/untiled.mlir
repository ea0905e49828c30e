// RUN: not lowfp-opt %s -p lower 2>&1 | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<4x4xf32>
  %y = nn.call %x kernel square : !nn.tensor<4x4xf32>
  nn.output %y named y
}
nn.graph named square {
  %x = nn.input named x : !nn.tensor<4x4xf32>
  %y = lowfp.scaled_matmul %x, %x accumulate f32 promote-every 128 scales [none, none] : !nn.tensor<4x4xf32>
  nn.output %y named y
}

// CHECK: lower cannot take lowfp.scaled_matmul: run select-tiles first
