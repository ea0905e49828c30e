// RUN: lowfp-opt %s -p raise | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x8xf32>
  %s = nn.weight named s : !nn.tensor<1x1xf32>
  %q = lowfp.quantize %x, %s rounding nearest-even saturate true given [scales] : !lowfp.tensor<[n]x8xe4m3, block = [*, *], scale = f32>
  %codes = lowfp.part %q named codes : !nn.tensor<[n]x8xe4m3>
  %again = lowfp.assemble %codes, %s : !lowfp.tensor<[n]x8xe4m3, block = [*, *], scale = f32>
  %y = lowfp.dequantize %again : !nn.tensor<[n]x8xf32>
  %flat = nn.reshape %y : !nn.tensor<[8*n]xf32>
  %pairs = nn.reshape %flat : !nn.tensor<[4*n]x2xf32>
  %dead = nn.reshape %x at unused : !nn.tensor<16xf32>
  nn.output %pairs named y
}

// CHECK:      %q = lowfp.quantize
// CHECK-NEXT: %y = lowfp.dequantize %q
// CHECK-NEXT: %pairs = nn.reshape %y : !nn.tensor<[4*n]x2xf32>
// CHECK-NEXT: nn.output %pairs
// CHECK-NEXT: nn.require that [(8*n), equals, 16] because "{{.*}}" at unused
