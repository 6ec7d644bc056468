module {
  func.func @main(%arg0: tensor<f32> {fxhlo.name = "args_0", fxhlo.role = "input"}, %arg1: tensor<4x5xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}, %arg2: tensor<4xi64> {fxhlo.name = "args_2", fxhlo.role = "input"}, %arg3: tensor<5xf32> {fxhlo.name = "args_3", fxhlo.role = "input"}, %arg4: tensor<f32> {fxhlo.name = "args_4", fxhlo.role = "input"}) -> (tensor<4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}) {
    %c = stablehlo.constant dense<-100> : tensor<i64>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i64>) -> tensor<4xi64>
    %1 = stablehlo.compare NE, %arg2, %0 : (tensor<4xi64>, tensor<4xi64>) -> tensor<4xi1>
    %c_0 = stablehlo.constant dense<0> : tensor<i64>
    %2 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i64>) -> tensor<4xi64>
    %3 = stablehlo.select %1, %arg2, %2 : tensor<4xi1>, tensor<4xi64>
    %4 = stablehlo.iota dim = 1 : tensor<4x5xi64>
    %5 = stablehlo.reshape %arg2 : (tensor<4xi64>) -> tensor<4x1xi64>
    %6 = stablehlo.broadcast_in_dim %5, dims = [0, 1] : (tensor<4x1xi64>) -> tensor<4x5xi64>
    %7 = stablehlo.compare EQ, %4, %6 : (tensor<4x5xi64>, tensor<4x5xi64>) -> tensor<4x5xi1>
    %8 = stablehlo.reshape %1 : (tensor<4xi1>) -> tensor<4x1xi1>
    %9 = stablehlo.broadcast_in_dim %8, dims = [0, 1] : (tensor<4x1xi1>) -> tensor<4x5xi1>
    %10 = stablehlo.and %7, %9 : tensor<4x5xi1>
    %11 = "stablehlo.gather"(%arg3, %3) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>}> : (tensor<5xf32>, tensor<4xi64>) -> tensor<4xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %12 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<4xf32>
    %13 = stablehlo.select %1, %11, %12 : tensor<4xi1>, tensor<4xf32>
    %14 = stablehlo.negate %13 : tensor<4xf32>
    %15 = stablehlo.divide %arg0, %arg4 : tensor<f32>
    %16 = stablehlo.broadcast_in_dim %15, dims = [] : (tensor<f32>) -> tensor<4xf32>
    %17 = stablehlo.multiply %14, %16 : tensor<4xf32>
    %18 = stablehlo.reshape %17 : (tensor<4xf32>) -> tensor<4x1xf32>
    %19 = stablehlo.broadcast_in_dim %18, dims = [0, 1] : (tensor<4x1xf32>) -> tensor<4x5xf32>
    %20 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<4x5xf32>
    %21 = stablehlo.select %10, %19, %20 : tensor<4x5xi1>, tensor<4x5xf32>
    return %21 : tensor<4x5xf32>
  }
}
