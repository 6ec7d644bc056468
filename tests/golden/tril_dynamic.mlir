module {
  func.func @main(
    %arg0: tensor<2x?x?xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[2, rows, columns]"}
  ) -> (
    tensor<2x?x?xf32> {fxhlo.name = "output", fxhlo.role = "output", fxhlo.shape = "[2, rows, columns]"}
  ) {
    %0 = stablehlo.get_dimension_size %arg0, dim = 1 : (tensor<2x?x?xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %2 = stablehlo.reshape %1 : (tensor<i64>) -> tensor<1xi64>
    %3 = stablehlo.get_dimension_size %arg0, dim = 2 : (tensor<2x?x?xf32>) -> tensor<i32>
    %4 = stablehlo.convert %3 : (tensor<i32>) -> tensor<i64>
    %5 = stablehlo.reshape %4 : (tensor<i64>) -> tensor<1xi64>
    %6 = stablehlo.concatenate %2, %5, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %7 = stablehlo.dynamic_iota %6, dim = 1 : (tensor<2xi64>) -> tensor<?x?xi64>
    %8 = stablehlo.dynamic_iota %6, dim = 0 : (tensor<2xi64>) -> tensor<?x?xi64>
    %9 = stablehlo.subtract %7, %8 : tensor<?x?xi64>
    %c = stablehlo.constant dense<-1> : tensor<i64>
    %10 = stablehlo.dynamic_broadcast_in_dim %c, %6, dims = [] : (tensor<i64>, tensor<2xi64>) -> tensor<?x?xi64>
    %11 = stablehlo.compare LE, %9, %10 : (tensor<?x?xi64>, tensor<?x?xi64>) -> tensor<?x?xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %c_0 = stablehlo.constant dense<2> : tensor<1xi64>
    %12 = stablehlo.concatenate %c_0, %2, %5, dim = 0 : (tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<3xi64>
    %13 = stablehlo.dynamic_broadcast_in_dim %11, %12, dims = [1, 2] : (tensor<?x?xi1>, tensor<3xi64>) -> tensor<2x?x?xi1>
    %14 = stablehlo.dynamic_broadcast_in_dim %cst, %12, dims = [] : (tensor<f32>, tensor<3xi64>) -> tensor<2x?x?xf32>
    %15 = stablehlo.select %13, %arg0, %14 : tensor<2x?x?xi1>, tensor<2x?x?xf32>
    return %15 : tensor<2x?x?xf32>
  }
}
