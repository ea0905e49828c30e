// RUN: lowfp-opt %s -p 'round-results{recipe="int8+act"}' | filecheck %s

// Text has no data to measure ranges on, and a recipe without `round_results` needs none.
nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %w = nn.weight named w : !nn.tensor<8x4xf32>
  %y = nn.matmul %x, %w at fc : !nn.tensor<[n]x4xf32>
  nn.output %y named y
}

// CHECK-NOT: lowfp.quantize
// CHECK: %y = nn.matmul %x, %w at fc
