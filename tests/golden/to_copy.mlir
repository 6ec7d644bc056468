module {
  func.func @main(
    %arg0: tensor<2x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}
  ) -> (
    tensor<2x3xi64> {fxhlo.name = "output.0", fxhlo.role = "output"},
    tensor<2x3xf16> {fxhlo.name = "output.1", fxhlo.role = "output"},
    tensor<2x3xf32> {fxhlo.name = "output.2", fxhlo.role = "output"}
  ) {
    %cst = stablehlo.constant dense<9.22337203E+18> : tensor<2x3xf32>
    %0 = stablehlo.compare LT, %arg0, %cst : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
    %cst_0 = stablehlo.constant dense<-9.22337203E+18> : tensor<2x3xf32>
    %1 = stablehlo.maximum %arg0, %cst_0 : tensor<2x3xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<2x3xf32>
    %2 = stablehlo.select %0, %1, %cst_1 : tensor<2x3xi1>, tensor<2x3xf32>
    %3 = stablehlo.compare GE, %arg0, %cst : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
    %4 = stablehlo.convert %2 : (tensor<2x3xf32>) -> tensor<2x3xi64>
    %c = stablehlo.constant dense<9223372036854775807> : tensor<2x3xi64>
    %5 = stablehlo.select %3, %c, %4 : tensor<2x3xi1>, tensor<2x3xi64>
    %6 = stablehlo.convert %arg0 : (tensor<2x3xf32>) -> tensor<2x3xf16>
    return %5, %6, %arg0 : tensor<2x3xi64>, tensor<2x3xf16>, tensor<2x3xf32>
  }
}
