module {
  func.func @main(
    %arg0: tensor<2x3x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<2x3x4xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.reverse %arg0, dims = [0, 2] : tensor<2x3x4xf32>
    return %0 : tensor<2x3x4xf32>
  }
}
