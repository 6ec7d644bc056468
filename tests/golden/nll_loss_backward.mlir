module {
  func.func @main(%arg0: tensor<f32> {fxhlo.name = "args_0", fxhlo.role = "input"}, %arg1: tensor<4x5xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}, %arg2: tensor<4xi64> {fxhlo.name = "args_2", fxhlo.role = "input"}, %arg3: tensor<5xf32> {fxhlo.name = "args_3", fxhlo.role = "input"}, %arg4: tensor<f32> {fxhlo.name = "args_4", fxhlo.role = "input"}) -> (tensor<4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}) {
    %c = stablehlo.constant dense<-100> : tensor<i64>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i64>) -> tensor<4xi64>
    %1 = stablehlo.compare NE, %arg2, %0 : (tensor<4xi64>, tensor<4xi64>) -> tensor<4xi1>
    %2 = stablehlo.iota dim = 1 : tensor<4x5xi64>
    %3 = stablehlo.reshape %arg2 : (tensor<4xi64>) -> tensor<4x1xi64>
    %4 = stablehlo.broadcast_in_dim %3, dims = [0, 1] : (tensor<4x1xi64>) -> tensor<4x5xi64>
    %5 = stablehlo.compare EQ, %2, %4 : (tensor<4x5xi64>, tensor<4x5xi64>) -> tensor<4x5xi1>
    %6 = stablehlo.reshape %1 : (tensor<4xi1>) -> tensor<4x1xi1>
    %7 = stablehlo.broadcast_in_dim %6, dims = [0, 1] : (tensor<4x1xi1>) -> tensor<4x5xi1>
    %8 = stablehlo.and %5, %7 : tensor<4x5xi1>
    %9 = "stablehlo.gather"(%arg3, %arg2) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>}> : (tensor<5xf32>, tensor<4xi64>) -> tensor<4xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %10 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<4xf32>
    %11 = stablehlo.select %1, %9, %10 : tensor<4xi1>, tensor<4xf32>
    %12 = stablehlo.negate %11 : tensor<4xf32>
    %13 = stablehlo.divide %arg0, %arg4 : tensor<f32>
    %14 = stablehlo.broadcast_in_dim %13, dims = [] : (tensor<f32>) -> tensor<4xf32>
    %15 = stablehlo.multiply %12, %14 : tensor<4xf32>
    %16 = stablehlo.reshape %15 : (tensor<4xf32>) -> tensor<4x1xf32>
    %17 = stablehlo.broadcast_in_dim %16, dims = [0, 1] : (tensor<4x1xf32>) -> tensor<4x5xf32>
    %18 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<4x5xf32>
    %19 = stablehlo.select %8, %17, %18 : tensor<4x5xi1>, tensor<4x5xf32>
    return %19 : tensor<4x5xf32>
  }
}
