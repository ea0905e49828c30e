// RUN: lowfp-opt %s -p 'tabulate{target="aarch64"}' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xint8>
  %scale = nn.constant value 0.25 : !nn.tensor<f32>
  %0 = lowfp.decode %x : !nn.tensor<[n]x8xf32>
  %1 = nn.mul %0, %scale : !nn.tensor<[n]x8xf32>
  %2 = nn.mul %1, %1 : !nn.tensor<[n]x8xf32>
  %y = lowfp.encode %2 rounding nearest-even saturate true : !nn.tensor<[n]x8xint8>
  nn.output %y named y
}

// The same ops now take all 256 codes, which makes them constants.
// CHECK:      nn.iota : !nn.tensor<256xi64>
// CHECK:      lowfp.encode {{.*}} : !nn.tensor<256xint8>
// CHECK:      nn.lookup {{.*}} : !nn.tensor<[n]x8xu8>
// CHECK-NEXT: nn.bitcast {{.*}} : !nn.tensor<[n]x8xint8>
