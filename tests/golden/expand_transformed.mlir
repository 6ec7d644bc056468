module {
  func.func @main(
    %arg0: tensor<2x1xf32> {fxhlo.name = "x_1", fxhlo.role = "input"}
  ) -> (
    tensor<3x2x4xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.broadcast_in_dim %arg0, dims = [1, 2] : (tensor<2x1xf32>) -> tensor<3x2x4xf32>
    return %0 : tensor<3x2x4xf32>
  }
}
