module {
  func.func @main(
    %arg0: tensor<4x1xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<2x3x4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.broadcast_in_dim %arg0, dims = [2, 3] : (tensor<4x1xf32>) -> tensor<2x3x4x5xf32>
    return %0 : tensor<2x3x4x5xf32>
  }
}
