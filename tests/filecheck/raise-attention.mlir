// RUN: lowfp-opt %s -p raise | filecheck %s

nn.graph named main {
  %q = nn.input named q : !nn.tensor<2x3x8xf32>
  %k = nn.input named k : !nn.tensor<2x8x5xf32>
  %v = nn.input named v : !nn.tensor<2x8x5xf32>
  %scores = nn.matmul %q, %k : !nn.tensor<2x3x5xf32>
  %e = nn.exp %scores : !nn.tensor<2x3x5xf32>
  %total = nn.reduce %e by add axis 2 : !nn.tensor<2x3x1xf32>
  %weights = nn.div %e, %total : !nn.tensor<2x3x5xf32>
  %values = nn.transpose %v order [0, 2, 1] : !nn.tensor<2x5x8xf32>
  %y = nn.matmul %weights, %values at mix : !nn.tensor<2x3x8xf32>
  nn.output %y named y
}

// CHECK:      %values = nn.transpose
// CHECK-NEXT: nn.attention at mix {
// CHECK-NEXT:   %scores = nn.matmul %q, %k
// CHECK:        [[MIXED:%.*]] = nn.matmul %weights, %values
// CHECK-NEXT:   nn.yield [[MIXED]]
