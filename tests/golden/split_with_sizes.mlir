module {
  func.func @main(
    %arg0: tensor<3x7xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<3x1xf32> {fxhlo.name = "output.0", fxhlo.role = "output"},
    tensor<3x2xf32> {fxhlo.name = "output.1", fxhlo.role = "output"},
    tensor<3x4xf32> {fxhlo.name = "output.2", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.slice %arg0 [0:3, 0:1] : (tensor<3x7xf32>) -> tensor<3x1xf32>
    %1 = stablehlo.slice %arg0 [0:3, 1:3] : (tensor<3x7xf32>) -> tensor<3x2xf32>
    %2 = stablehlo.slice %arg0 [0:3, 3:7] : (tensor<3x7xf32>) -> tensor<3x4xf32>
    return %0, %1, %2 : tensor<3x1xf32>, tensor<3x2xf32>, tensor<3x4xf32>
  }
}
