module {
  func.func @main(%arg0: tensor<5x2xf32> {fxhlo.name = "table.weight", fxhlo.role = "parameter"}, %arg1: tensor<i64> {fxhlo.name = "calls", fxhlo.role = "buffer", tf.aliasing_output = 2 : i32}, %arg2: tensor<f32> {fxhlo.name = "offset", fxhlo.role = "buffer"}, %arg3: tensor<?xi64> {fxhlo.name = "batch.ids", fxhlo.role = "input", fxhlo.shape = "[n]"}) -> (tensor<?x5xf32> {fxhlo.name = "output.0.scores", fxhlo.role = "output", fxhlo.shape = "[(n//2), 5]"}, tensor<i64> {fxhlo.name = "output.0.calls", fxhlo.role = "output"}, tensor<i64> {fxhlo.name = "calls", fxhlo.replaces = "calls", fxhlo.role = "update"}) {
    %c = stablehlo.constant dense<1> : tensor<i64>
    %0 = stablehlo.add %arg1, %c : tensor<i64>
    %1 = "stablehlo.gather"(%arg0, %arg3) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 2>}> : (tensor<5x2xf32>, tensor<?xi64>) -> tensor<?x2xf32>
    %c_0 = stablehlo.constant dense<2> : tensor<1xi64>
    %2 = stablehlo.get_dimension_size %arg3, dim = 0 : (tensor<?xi64>) -> tensor<i32>
    %3 = stablehlo.convert %2 : (tensor<i32>) -> tensor<i64>
    %c_1 = stablehlo.constant dense<2> : tensor<i64>
    %4 = stablehlo.remainder %3, %c_1 : tensor<i64>
    %5 = stablehlo.add %4, %c_1 : tensor<i64>
    %6 = stablehlo.remainder %5, %c_1 : tensor<i64>
    %7 = stablehlo.subtract %3, %6 : tensor<i64>
    %8 = stablehlo.divide %7, %c_1 : tensor<i64>
    %9 = stablehlo.reshape %8 : (tensor<i64>) -> tensor<1xi64>
    %10 = stablehlo.concatenate %c_0, %9, %c_0, dim = 0 : (tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<3xi64>
    %11 = stablehlo.dynamic_reshape %1, %10 : (tensor<?x2xf32>, tensor<3xi64>) -> tensor<2x?x2xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %12 = stablehlo.reduce(%11 init: %cst) applies stablehlo.add across dimensions = [0] : (tensor<2x?x2xf32>, tensor<f32>) -> tensor<?x2xf32>
    %13 = stablehlo.dot_general %12, %arg0, contracting_dims = [1] x [1], precision = [HIGHEST, HIGHEST] : (tensor<?x2xf32>, tensor<5x2xf32>) -> tensor<?x5xf32>
    %14 = stablehlo.convert %0 : (tensor<i64>) -> tensor<f32>
    %c_2 = stablehlo.constant dense<5> : tensor<1xi64>
    %15 = stablehlo.concatenate %9, %c_2, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %16 = stablehlo.dynamic_broadcast_in_dim %14, %15, dims = [] : (tensor<f32>, tensor<2xi64>) -> tensor<?x5xf32>
    %17 = stablehlo.multiply %13, %16 : tensor<?x5xf32>
    %18 = stablehlo.dynamic_broadcast_in_dim %arg2, %15, dims = [] : (tensor<f32>, tensor<2xi64>) -> tensor<?x5xf32>
    %19 = stablehlo.add %17, %18 : tensor<?x5xf32>
    return %19, %0, %0 : tensor<?x5xf32>, tensor<i64>, tensor<i64>
  }
}
