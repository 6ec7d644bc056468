module {
  func.func @main(%arg0: tensor<f32> {fxhlo.name = "args_0", fxhlo.role = "input"}, %arg1: tensor<4x5xf32> {fxhlo.name = "args_1", fxhlo.role = "input"}, %arg2: tensor<4xi64> {fxhlo.name = "args_2", fxhlo.role = "input"}, %arg3: tensor<5xf32> {fxhlo.name = "args_3", fxhlo.role = "input"}, %arg4: tensor<f32> {fxhlo.name = "args_4", fxhlo.role = "input"}) -> (tensor<4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}) {
    %0 = stablehlo.divide %arg0, %arg4 : tensor<f32>
    %1 = stablehlo.reshape %arg2 : (tensor<4xi64>) -> tensor<4x1xi64>
    %c = stablehlo.constant dense<-100> : tensor<i64>
    %2 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i64>) -> tensor<4x1xi64>
    %3 = stablehlo.compare NE, %1, %2 : (tensor<4x1xi64>, tensor<4x1xi64>) -> tensor<4x1xi1>
    %c_0 = stablehlo.constant dense<0> : tensor<i64>
    %4 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i64>) -> tensor<4x1xi64>
    %5 = stablehlo.select %3, %1, %4 : tensor<4x1xi1>, tensor<4x1xi64>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %6 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<4x5xf32>
    %7 = stablehlo.iota dim = 0 : tensor<4x1xi64>
    %8 = stablehlo.reshape %7 : (tensor<4x1xi64>) -> tensor<4x1x1xi64>
    %9 = stablehlo.reshape %5 : (tensor<4x1xi64>) -> tensor<4x1x1xi64>
    %10 = stablehlo.concatenate %8, %9, dim = 2 : (tensor<4x1x1xi64>, tensor<4x1x1xi64>) -> tensor<4x1x2xi64>
    %cst_1 = stablehlo.constant dense<-1.000000e+00> : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<4x1xf32>
    %12 = "stablehlo.scatter"(%6, %10, %11) <{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0, 1], scatter_dims_to_operand_dims = [0, 1], index_vector_dim = 2>}> ({
    ^bb0(%arg5: tensor<f32>, %arg6: tensor<f32>):
      stablehlo.return %arg6 : tensor<f32>
    }) : (tensor<4x5xf32>, tensor<4x1x2xi64>, tensor<4x1xf32>) -> tensor<4x5xf32>
    %13 = stablehlo.reshape %arg3 : (tensor<5xf32>) -> tensor<1x5xf32>
    %14 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<f32>) -> tensor<1x5xf32>
    %15 = stablehlo.multiply %14, %13 : tensor<1x5xf32>
    %16 = stablehlo.broadcast_in_dim %3, dims = [0, 1] : (tensor<4x1xi1>) -> tensor<4x5xi1>
    %17 = stablehlo.broadcast_in_dim %15, dims = [0, 1] : (tensor<1x5xf32>) -> tensor<4x5xf32>
    %18 = stablehlo.select %16, %17, %6 : tensor<4x5xi1>, tensor<4x5xf32>
    %19 = stablehlo.multiply %12, %18 : tensor<4x5xf32>
    return %19 : tensor<4x5xf32>
  }
}
