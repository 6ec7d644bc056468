module {
  func.func @main(
    %arg0: tensor<?x1xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[n, 1]"},
    %arg1: tensor<?x?xf32> {fxhlo.name = "args_1", fxhlo.role = "input", fxhlo.shape = "[batch, width]"}
  ) -> (
    tensor<?x?x?xf32> {fxhlo.name = "output", fxhlo.role = "output", fxhlo.shape = "[batch, n, width]"}
  ) {
    %0 = stablehlo.get_dimension_size %arg1, dim = 0 : (tensor<?x?xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %2 = stablehlo.reshape %1 : (tensor<i64>) -> tensor<1xi64>
    %3 = stablehlo.get_dimension_size %arg0, dim = 0 : (tensor<?x1xf32>) -> tensor<i32>
    %4 = stablehlo.convert %3 : (tensor<i32>) -> tensor<i64>
    %5 = stablehlo.reshape %4 : (tensor<i64>) -> tensor<1xi64>
    %6 = stablehlo.get_dimension_size %arg1, dim = 1 : (tensor<?x?xf32>) -> tensor<i32>
    %7 = stablehlo.convert %6 : (tensor<i32>) -> tensor<i64>
    %8 = stablehlo.reshape %7 : (tensor<i64>) -> tensor<1xi64>
    %9 = stablehlo.concatenate %2, %5, %8, dim = 0 : (tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<3xi64>
    %10 = stablehlo.dynamic_broadcast_in_dim %arg0, %9, dims = [1, 2] : (tensor<?x1xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    return %10 : tensor<?x?x?xf32>
  }
}
