// RUN: lowfp-opt %s -p expand-quantize | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x40xf32>
  %q = lowfp.quantize %x rounding nearest-even saturate true rule amax target 448.0 : !lowfp.tensor<[n]x40xe4m3, block = [1, 32], scale = f32>
  %y = lowfp.dequantize %q : !nn.tensor<[n]x40xf32>
  nn.output %y named y
}

// CHECK:      nn.pad %x, {{.*}} : !nn.tensor<[n]x64xf32>
// CHECK:      nn.reduce {{.*}} by max axis 2 : !nn.tensor<[n]x2x1xf32>
// CHECK:      [[SCALES:%\w+]] = nn.repeat {{.*}} times 32 : !nn.tensor<[n]x40xf32>
// CHECK-NEXT: [[RATIO:%\w+]] = nn.div %x, [[SCALES]]
// CHECK-NEXT: [[CODES:%\w+]] = lowfp.encode [[RATIO]] rounding nearest-even
// CHECK-NEXT: [[VALUES:%\w+]] = lowfp.decode [[CODES]]
// CHECK-NEXT: %y = nn.mul [[VALUES]], [[SCALES]]
