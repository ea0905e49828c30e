// RUN: lowfp-opt %s -p sink-transposes | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<2x5x3xf32>
  %bias = nn.weight named bias : !nn.tensor<3x1xf32>
  %first = nn.transpose %x order [0, 2, 1] : !nn.tensor<2x3x5xf32>
  %sum = nn.add %first, %bias : !nn.tensor<2x3x5xf32>
  %last = nn.transpose %sum order [0, 2, 1] : !nn.tensor<2x5x3xf32>
  nn.output %last named y
}

// CHECK-NOT:  nn.transpose
// CHECK:      [[BIAS:%\w+]] = nn.reshape %bias : !nn.tensor<1x1x3xf32>
// CHECK-NEXT: %last = nn.add %x, [[BIAS]] : !nn.tensor<2x5x3xf32>
// CHECK-NEXT: nn.output %last
