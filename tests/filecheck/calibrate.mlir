// RUN: lowfp-opt %s -p 'calibrate{recipe="int8+act"},apply-recipe{recipe="int8+act"}' | filecheck %s

// Text has no data to measure. A range that is noted already stays, and becomes a static scale.
nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %w = nn.weight named w : !nn.tensor<8x4xf32>
  %y = nn.matmul %x, %w amax [3.5, none] at fc : !nn.tensor<[n]x4xf32>
  nn.output %y named y
}

// CHECK: nn.constant value 3.5 data true
// CHECK: lowfp.quantize %x, {{.*}} given [scales]
// CHECK: %y = nn.matmul {{%\w+}}, {{%\w+}} at fc
