// RUN: lowfp-opt %s -p expand-math | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]xf32>
  %e = nn.exp %x at growth : !nn.tensor<[n]xf32>
  %y = nn.log %e at decay : !nn.tensor<[n]xf32>
  nn.output %y named y
}

// CHECK-NOT: nn.exp
// CHECK:     nn.fma {{.*}} at growth
// CHECK:     %e = nn.mul {{.*}} at growth
// CHECK:     nn.cast %e at decay : !nn.tensor<[n]xf64>
// CHECK-NOT: nn.log
// CHECK:     %y = nn.cast {{.*}} : !nn.tensor<[n]xf32>
