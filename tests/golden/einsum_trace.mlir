module {
  func.func @main(
    %arg0: tensor<2x4x4xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<2xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %c = stablehlo.constant dense<[[[true, false, false, false], [false, true, false, false], [false, false, true, false], [false, false, false, true]], [[true, false, false, false], [false, true, false, false], [false, false, true, false], [false, false, false, true]]]> : tensor<2x4x4xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<2x4x4xf32>
    %0 = stablehlo.select %c, %arg0, %cst_0 : tensor<2x4x4xi1>, tensor<2x4x4xf32>
    %1 = stablehlo.reduce(%0 init: %cst) applies stablehlo.add across dimensions = [2] : (tensor<2x4x4xf32>, tensor<f32>) -> tensor<2x4xf32>
    %2 = stablehlo.reduce(%1 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<2x4xf32>, tensor<f32>) -> tensor<2xf32>
    return %2 : tensor<2xf32>
  }
}
