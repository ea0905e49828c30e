// RUN: lowfp-opt %s -p differentiate | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<1x8xf32>
  %w = nn.input named w role state trained true : !nn.tensor<8x1xf32>
  %seed = nn.input named seed : !nn.tensor<f32>
  %y = nn.matmul %x, %w at fc : !nn.tensor<1x1xf32>
  %loss = nn.reshape %y : !nn.tensor<f32>
  %dx = nn.gradient %loss, %seed, %x : !nn.tensor<1x8xf32>
  %dw = nn.gradient %loss, %seed, %w : !nn.tensor<8x1xf32>
  nn.output %dx named dx
  nn.output %dw named dw
}

// CHECK:      [[G:%\w+]] = nn.reshape %seed : !nn.tensor<1x1xf32>
// CHECK-NEXT: [[WT:%\w+]] = nn.transpose %w
// CHECK-NEXT: %dx = nn.matmul [[G]], [[WT]] product 0 gradient-of 0 at fc
// CHECK-NEXT: [[XT:%\w+]] = nn.transpose %x
// CHECK-NEXT: %dw = nn.matmul [[XT]], [[G]] product 0 gradient-of 1 at fc
// CHECK-NOT:  nn.gradient
