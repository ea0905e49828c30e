// RUN: lowfp-opt %s -p select-accumulator,count-overflows | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xint8>
  %w = nn.weight named w : !nn.tensor<8x16xint8>
  // CHECK:      [[FLAGGED:%\w+]] = lowfp.scaled_matmul %x, %w accumulate fixed16-nan
  // CHECK-NEXT: nn.ne [[FLAGGED]], [[FLAGGED]]
  // CHECK:      nn.output {{.*}} named "0 short" role overflows
  // CHECK-NEXT: %y = lowfp.scaled_matmul {{.*}} fixed16-wrap {{.*}}overflows are counted
  %y = lowfp.scaled_matmul %x, %w accumulate fixed16-wrap scales [none, none] at short : !nn.tensor<[n]x16xf32>
  // CHECK-NEXT: %z = lowfp.scaled_matmul {{.*}} fixed19-wrap {{.*}}is exact
  %z = lowfp.scaled_matmul %x, %w accumulate fixed19-wrap scales [none, none] at long : !nn.tensor<[n]x16xf32>
  nn.output %y named y
  nn.output %z named z
}
