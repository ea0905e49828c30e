// RUN: lowfp-opt %s -p hoist-constants | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<256x512xf32>
  %w = nn.weight named w : !nn.tensor<512x256xf32>
  %t = nn.transpose %w order [1, 0] : !nn.tensor<256x512xf32>
  %codes = lowfp.encode %t rounding nearest-even saturate true : !nn.tensor<256x512xe4m3>
  %wide = lowfp.decode %codes : !nn.tensor<256x512xf32>
  %scaled = nn.neg %wide : !nn.tensor<256x512xf32>
  %y = nn.add %x, %scaled : !nn.tensor<256x512xf32>
  nn.output %y named y
}

// The stored value is the narrowest one.
// CHECK:      %codes = nn.weight named "prepared 0" : !nn.tensor<256x512xe4m3>
// CHECK-NEXT: %wide = lowfp.decode %codes
// CHECK:      nn.graph named prepare
// CHECK-NEXT: nn.input named w
// CHECK-NEXT: nn.transpose
// CHECK-NEXT: lowfp.encode
// CHECK-NEXT: nn.output {{.*}} named "prepared 0"
