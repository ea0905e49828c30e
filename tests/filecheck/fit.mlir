// RUN: lowfp-opt %s -p 'fit{recipe="int8+fit"},apply-recipe{recipe="int8+fit"}' | filecheck %s

// Text has no weights to fit. Parts that are noted already stay, and take the place of the layer's weights.
nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %w = nn.weight named w : !nn.tensor<8x4xf32>
  %y = nn.matmul %x, %w fitted [none, mine] at fc : !nn.tensor<[n]x4xf32>
  nn.output %y named y
}

// CHECK-NOT:  named w
// CHECK:      [[CODES:%\w+]] = nn.weight named "mine.codes" : !nn.tensor<8x4xint8>
// CHECK-NEXT: [[SCALES:%\w+]] = nn.weight named "mine.scales" : !nn.tensor<1x4xf32>
// CHECK-NEXT: lowfp.assemble [[CODES]], [[SCALES]]
