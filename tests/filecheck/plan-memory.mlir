// RUN: lowfp-opt %s -p select-accumulator,form-kernels,plan-memory | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x16xf32>
  %bias = nn.weight named bias : !nn.tensor<1xf32>
  %w = nn.weight named w : !nn.tensor<16x16xf32>
  %a = lowfp.scaled_matmul %x, %w scales [none, none] : !nn.tensor<[n]x16xf32>
  %b = lowfp.scaled_matmul %a, %w scales [none, none] : !nn.tensor<[n]x16xf32>
  %c = lowfp.scaled_matmul %b, %w scales [none, none] : !nn.tensor<[n]x16xf32>
  %d = lowfp.scaled_matmul %c, %w scales [none, none] : !nn.tensor<[n]x16xf32>
  %y = nn.add %d, %bias : !nn.tensor<[n]x16xf32>
  nn.output %y named y
}

// CHECK: nn.graph named main slots [(64*n), (64*n)]
// CHECK: nn.weight named bias offset 0
// CHECK: nn.weight named w offset 64
// CHECK: %a = nn.call {{.*}} slot 0
// CHECK: %b = nn.call {{.*}} slot 1
// CHECK: %c = nn.call {{.*}} slot 0
// CHECK: %y = nn.call %c, %w, %bias kernel matmul_1 :
