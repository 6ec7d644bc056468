module {
  func.func @main(%arg0: tensor<2x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}) -> (tensor<2x3xi64> {fxhlo.name = "output.0", fxhlo.role = "output"}, tensor<2x3xf16> {fxhlo.name = "output.1", fxhlo.role = "output"}, tensor<2x3xf32> {fxhlo.name = "output.2", fxhlo.role = "output"}) {
    %0 = stablehlo.convert %arg0 : (tensor<2x3xf32>) -> tensor<2x3xi64>
    %1 = stablehlo.convert %arg0 : (tensor<2x3xf32>) -> tensor<2x3xf16>
    return %0, %1, %arg0 : tensor<2x3xi64>, tensor<2x3xf16>, tensor<2x3xf32>
  }
}
