// RUN: lowfp-opt %s -p 'smooth{recipe="{\"preset\": \"int8+act\", \"smoothing\": 0.5}"}' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %wq = nn.weight named wq : !nn.tensor<8x4xf32>
  %wk = nn.weight named wk : !nn.tensor<8x4xf32>
  %q = nn.matmul %x, %wq at query : !nn.tensor<[n]x4xf32>
  %k = nn.matmul %x, %wk at key : !nn.tensor<[n]x4xf32>
  nn.output %q named q
  nn.output %k named k
}

// Layers with one input share their factors.
// CHECK:      [[S:%\w+]] = nn.weight named "smoothing factors 0" made-by smooth : !nn.tensor<8xf32>
// CHECK-NEXT: [[X:%\w+]] = nn.div %x, [[S]]
// CHECK:      [[WQ:%\w+]] = nn.mul %wq, {{.*}} : !nn.tensor<8x4xf32>
// CHECK-NEXT: %q = nn.matmul [[X]], [[WQ]]
// CHECK:      [[WK:%\w+]] = nn.mul %wk, {{.*}} : !nn.tensor<8x4xf32>
// CHECK-NEXT: %k = nn.matmul [[X]], [[WK]]
