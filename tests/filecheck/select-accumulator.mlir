// RUN: lowfp-opt %s -p select-accumulator | filecheck %s

nn.graph named main {
  %a = nn.input named a : !nn.tensor<[n]x512xe4m3>
  %b = nn.input named b : !nn.tensor<512x8xe4m3>
  %i = nn.input named i : !nn.tensor<512x512xint8>
  // CHECK: %usual = {{.*}} accumulate f32 promote-every 128 {{.*}} because "e4m3 x e4m3, K = 512; error at most 8e-06
  %usual = lowfp.scaled_matmul %a, %b scales [none, none] : !nn.tensor<[n]x8xf32>
  // CHECK: %exact = {{.*}} accumulate f64 promote-every never {{.*}} exact sum demanded; the sum fits 45 bits and is exact
  %exact = lowfp.scaled_matmul %a, %b exact true scales [none, none] : !nn.tensor<[n]x8xf32>
  // CHECK: %named = {{.*}} accumulate hopper promote-every 64 {{.*}} named
  %named = lowfp.scaled_matmul %a, %b accumulate hopper promote-every 64 scales [none, none] : !nn.tensor<[n]x8xf32>
  // CHECK: %whole = {{.*}} accumulate i32 promote-every never {{.*}} fits 24 bits and is exact
  %whole = lowfp.scaled_matmul %i, %i scales [none, none] : !nn.tensor<512x512xf32>
}
