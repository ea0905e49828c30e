// RUN: lowfp-opt %s -p 'form-kernels,plan-memory,select-tiles{target="x86-64-v4"}' | filecheck %s

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]x128xe4m3>
  %w = nn.input named w : !nn.tensor<128x128xe4m3>
  %y = lowfp.scaled_matmul %x, %w accumulate f32 promote-every 128 scales [none, none] : !nn.tensor<[n]x128xf32>
  %z = lowfp.scaled_matmul %x, %w accumulate hopper promote-every 128 scales [none, none] : !nn.tensor<[n]x128xf32>
  nn.output %y named y
  nn.output %z named z
}

// CHECK: lowfp.target = "x86-64-v4"
// CHECK: dot fma tile [6, 64] cache-block [192, 512, 128] tiled-because "{{.*}}6 rows by 4 vectors take 30 of 32 registers
// CHECK: dot tensor-core tile [2, 32]
