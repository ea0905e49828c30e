// RUN: lowfp-opt %s -p fuse-scales,select-accumulator,expand-convolutions | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<1x9x16xf32>
  %w = nn.weight named w : !nn.tensor<48x4xf32>
  %zero = nn.constant value 0.0 : !nn.tensor<f32>
  %y = nn.conv taps [3] strides [2] dilations [1] before [1] after [1] {
    %rows = nn.patches %x, %zero at conv : !nn.tensor<1x5x48xf32>
    %product = nn.matmul %rows, %w at conv : !nn.tensor<1x5x4xf32>
    nn.yield %product
  } : !nn.tensor<1x5x4xf32>
  nn.output %y named y
}

// CHECK:      nn.pad %x, %zero axis 1 before 1 at conv : !nn.tensor<1x11x16xf32>
// CHECK-NEXT: nn.window {{.*}} axis 1 size 3 step 2
// CHECK-NEXT: %rows = nn.reshape
// CHECK-NEXT: %product = lowfp.scaled_matmul %rows, %w {{.*}} convolves true
// CHECK-NEXT: nn.output %product
