module {
  func.func @main(
    %arg0: tensor<f32> {fxhlo.name = "args_0", fxhlo.role = "input"},
    %arg1: tensor<4x5xf32> {fxhlo.name = "args_1", fxhlo.role = "input"},
    %arg2: tensor<4xi64> {fxhlo.name = "args_2", fxhlo.role = "input"},
    %arg3: tensor<5xf32> {fxhlo.name = "args_3", fxhlo.role = "input"},
    %arg4: tensor<f32> {fxhlo.name = "args_4", fxhlo.role = "input"}
  ) -> (
    tensor<4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}
  ) {
    %c = stablehlo.constant dense<-100> : tensor<4xi64>
    %0 = stablehlo.compare NE, %arg2, %c : (tensor<4xi64>, tensor<4xi64>) -> tensor<4xi1>
    %c_0 = stablehlo.constant dense<[[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]> : tensor<4x5xi64>
    %1 = stablehlo.reshape %arg2 : (tensor<4xi64>) -> tensor<4x1xi64>
    %2 = stablehlo.broadcast_in_dim %1, dims = [0, 1] : (tensor<4x1xi64>) -> tensor<4x5xi64>
    %3 = stablehlo.compare EQ, %c_0, %2 : (tensor<4x5xi64>, tensor<4x5xi64>) -> tensor<4x5xi1>
    %4 = stablehlo.reshape %0 : (tensor<4xi1>) -> tensor<4x1xi1>
    %5 = stablehlo.broadcast_in_dim %4, dims = [0, 1] : (tensor<4x1xi1>) -> tensor<4x5xi1>
    %6 = stablehlo.and %3, %5 : tensor<4x5xi1>
    %7 = "stablehlo.gather"(%arg3, %arg2) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>}> : (tensor<5xf32>, tensor<4xi64>) -> tensor<4xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<4xf32>
    %8 = stablehlo.select %0, %7, %cst : tensor<4xi1>, tensor<4xf32>
    %9 = stablehlo.negate %8 : tensor<4xf32>
    %10 = stablehlo.divide %arg0, %arg4 : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %10, dims = [] : (tensor<f32>) -> tensor<4xf32>
    %12 = stablehlo.multiply %9, %11 : tensor<4xf32>
    %13 = stablehlo.reshape %12 : (tensor<4xf32>) -> tensor<4x1xf32>
    %14 = stablehlo.broadcast_in_dim %13, dims = [0, 1] : (tensor<4x1xf32>) -> tensor<4x5xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<4x5xf32>
    %15 = stablehlo.select %6, %14, %cst_1 : tensor<4x5xi1>, tensor<4x5xf32>
    return %15 : tensor<4x5xf32>
  }
}
