// RUN: lowfp-opt %s -p expand-collectives | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<256xf32>
  %y = lowfp.all_reduce %x rank 1 ranks 2 format e4m3 by add : !nn.tensor<256xf32>
  nn.output %y named y
}

// 256 codes and two 2-byte scales. Rank 0's part comes first in the sum, and this rank's own is rounded too.
// CHECK:      [[OWN:%\w+]] = lowfp.to_wire %x format e4m3 block 128 {{.*}} : !nn.tensor<260xu8>
// CHECK-NEXT: lowfp.exchange [[OWN]] rank 1 ranks 2 counts [260]
// CHECK:      [[FIRST:%\w+]] = lowfp.dequantize
// CHECK:      nn.slice [[OWN]]
// CHECK:      [[SECOND:%\w+]] = lowfp.dequantize
// CHECK-NEXT: %y = nn.add [[FIRST]], [[SECOND]]
