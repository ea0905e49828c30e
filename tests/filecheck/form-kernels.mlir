// RUN: lowfp-opt %s -p select-accumulator,form-kernels | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %w = nn.weight named w : !nn.tensor<8x8xf32>
  %v = nn.weight named v : !nn.tensor<8x8xf32>
  %a = lowfp.scaled_matmul %x, %w scales [none, none] at first : !nn.tensor<[n]x8xf32>
  %b = nn.abs %a : !nn.tensor<[n]x8xf32>
  %c = lowfp.scaled_matmul %b, %v scales [none, none] at second : !nn.tensor<[n]x8xf32>
  %d = nn.abs %c : !nn.tensor<[n]x8xf32>
  %z = lowfp.scaled_matmul %d, %v scales [none, none] at third : !nn.tensor<[n]x8xf32>
  %e = nn.reshape %z : !nn.tensor<[2*n]x4xf32>
  %total = nn.reduce %e by add axis 1 : !nn.tensor<[2*n]x1xf32>
  %y = nn.div %e, %total at norm : !nn.tensor<[2*n]x4xf32>
  nn.output %y named y
}

// Two layers share one kernel, and a row's reduction stays with its uses.
// CHECK:      %b = nn.call %x, %w kernel matmul_0 at first
// CHECK-NEXT: %d = nn.call %b, %v kernel matmul_0 at second
// CHECK-NEXT: %z = nn.call %d, %v kernel matmul_1 at third
// CHECK-NEXT: %y = nn.call %z kernel reduce_2 at norm
// CHECK:      nn.graph named matmul_0
// CHECK:      lowfp.scaled_matmul
// CHECK-NEXT: nn.abs
// CHECK:      nn.graph named reduce_2
// CHECK:      nn.reshape
// CHECK-NEXT: nn.reduce
// CHECK-NEXT: nn.div
