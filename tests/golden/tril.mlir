module {
  func.func @main(%arg0: tensor<2x4x5xf32> {fxhlo.name = "args_0", fxhlo.role = "input"}) -> (tensor<2x4x5xf32> {fxhlo.name = "output", fxhlo.role = "output"}) {
    %0 = stablehlo.iota dim = 1 : tensor<4x5xi64>
    %1 = stablehlo.iota dim = 0 : tensor<4x5xi64>
    %2 = stablehlo.subtract %0, %1 : tensor<4x5xi64>
    %c = stablehlo.constant dense<-1> : tensor<i64>
    %3 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i64>) -> tensor<4x5xi64>
    %4 = stablehlo.compare LE, %2, %3 : (tensor<4x5xi64>, tensor<4x5xi64>) -> tensor<4x5xi1>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [1, 2] : (tensor<4x5xi1>) -> tensor<2x4x5xi1>
    %6 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x4x5xf32>
    %7 = stablehlo.select %5, %arg0, %6 : tensor<2x4x5xi1>, tensor<2x4x5xf32>
    return %7 : tensor<2x4x5xf32>
  }
}
