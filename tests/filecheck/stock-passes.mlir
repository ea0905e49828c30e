// RUN: lowfp-opt %s -p cse | filecheck %s --check-prefix CSE
// RUN: lowfp-opt %s -p dce | filecheck %s --check-prefix DCE

nn.graph named main {
  %x = nn.input named x : !nn.tensor<[n]xf32>
  %unused = nn.input named unused : !nn.tensor<4xf32>
  %a = nn.neg %x : !nn.tensor<[n]xf32>
  %b = nn.neg %x : !nn.tensor<[n]xf32>
  %dead = nn.abs %x : !nn.tensor<[n]xf32>
  %checked = nn.reshape %x : !nn.tensor<2x3xf32>
  %sent = lowfp.all_reduce %x rank 0 ranks 2 format full by add : !nn.tensor<[n]xf32>
  %zero = nn.constant value 0.0 : !nn.tensor<f32>
  %minus = nn.constant value -0.0 : !nn.tensor<f32>
  %y = nn.add %a, %b : !nn.tensor<[n]xf32>
  %z = nn.min %zero, %minus : !nn.tensor<f32>
  nn.output %y named y
  nn.output %z named z
}
func.func @f(%p: !simd.ptr) {
  %first = simd.load %p : f32
  %c = simd.mul %first, %first : f32
  %d = simd.mul %first, %first : f32
  %idle = simd.sqrt %first : f32
  simd.store %p, %c
  %second = simd.load %p : f32
  %e = simd.add %d, %second : f32
  simd.store %p, %e
  func.return
}

// CSE: nn.add %a, %a
// CSE: nn.min %zero, %minus
// CSE: simd.add %c, %second

// An input, a check of sizes and a message to other ranks all stay.
// DCE: %unused = nn.input
// DCE-NOT: nn.abs
// DCE: %checked = nn.reshape
// DCE: %sent = lowfp.all_reduce
// DCE-NOT: simd.sqrt
// DCE: simd.store %p, %c
