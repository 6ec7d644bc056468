module {
  func.func @main(
    %arg0: tensor<3x5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<3x5xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}
  ) -> (
    tensor<3x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %0 = stablehlo.exponential %arg1 : tensor<3x5xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %1 = stablehlo.reduce(%arg0 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<3x5xf32>, tensor<f32>) -> tensor<3xf32>
    %2 = stablehlo.reshape %1 : (tensor<3xf32>) -> tensor<3x1xf32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [0, 1] : (tensor<3x1xf32>) -> tensor<3x5xf32>
    %4 = stablehlo.multiply %0, %3 : tensor<3x5xf32>
    %5 = stablehlo.subtract %arg0, %4 : tensor<3x5xf32>
    return %5 : tensor<3x5xf32>
  }
}
