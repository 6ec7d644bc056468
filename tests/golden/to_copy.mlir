module {
  func.func @main(%arg0: tensor<2x3xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}) -> (tensor<2x3xi64> {fxhlo.name = "output.0", fxhlo.role = "output"}, tensor<2x3xf16> {fxhlo.name = "output.1", fxhlo.role = "output"}, tensor<2x3xf32> {fxhlo.name = "output.2", fxhlo.role = "output"}) {
    %cst = stablehlo.constant dense<9.22337203E+18> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x3xf32>
    %1 = stablehlo.compare LT, %arg0, %0 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
    %cst_0 = stablehlo.constant dense<-9.22337203E+18> : tensor<f32>
    %2 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<2x3xf32>
    %3 = stablehlo.maximum %arg0, %2 : tensor<2x3xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %4 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<2x3xf32>
    %5 = stablehlo.select %1, %3, %4 : tensor<2x3xi1>, tensor<2x3xf32>
    %6 = stablehlo.compare GE, %arg0, %0 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
    %7 = stablehlo.convert %5 : (tensor<2x3xf32>) -> tensor<2x3xi64>
    %c = stablehlo.constant dense<9223372036854775807> : tensor<i64>
    %8 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i64>) -> tensor<2x3xi64>
    %9 = stablehlo.select %6, %8, %7 : tensor<2x3xi1>, tensor<2x3xi64>
    %10 = stablehlo.convert %arg0 : (tensor<2x3xf32>) -> tensor<2x3xf16>
    return %9, %10, %arg0 : tensor<2x3xi64>, tensor<2x3xf16>, tensor<2x3xf32>
  }
}
