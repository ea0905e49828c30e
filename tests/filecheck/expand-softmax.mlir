// RUN: lowfp-opt %s -p fuse-scales,select-accumulator,expand-softmax | filecheck %s

nn.graph named main {
  %q = nn.input named q : !nn.tensor<2x3x8xf32>
  %k = nn.input named k : !nn.tensor<2x8x[n]xf32>
  %v = nn.input named v : !nn.tensor<2x[n]x8xf32>
  %at = nn.input named positions : !nn.tensor<1x3x1xi64>
  %y = nn.attention causal true window 4 {
    %scores = nn.matmul %q, %k : !nn.tensor<2x3x[n]xf32>
    %weights = nn.softmax %scores, %at : !nn.tensor<2x3x[n]xf32>
    %mixed = nn.matmul %weights, %v : !nn.tensor<2x3x8xf32>
    nn.yield %mixed
  } : !nn.tensor<2x3x8xf32>
  nn.output %y named y
}

// CHECK:      nn.iota
// CHECK:      nn.attention causal true window 4 {
// CHECK-NEXT:   %scores = lowfp.scaled_matmul
// CHECK-NEXT:   nn.mask %scores, %{{.*}}, %at window 4
// CHECK:        nn.exp
// CHECK:        %weights = nn.div
// CHECK-NEXT:   %mixed = lowfp.scaled_matmul %weights, %v
