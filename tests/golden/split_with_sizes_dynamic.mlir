module {
  func.func @main(%arg0: tensor<?x?xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[batch, length]"}) -> (tensor<?x2xf32> {fxhlo.name = "output.0", fxhlo.role = "output", fxhlo.shape = "[batch, 2]"}, tensor<?x?xf32> {fxhlo.name = "output.1", fxhlo.role = "output", fxhlo.shape = "[batch, length - 3]"}, tensor<?x1xf32> {fxhlo.name = "output.2", fxhlo.role = "output", fxhlo.shape = "[batch, 1]"}) {
    %c = stablehlo.constant dense<0> : tensor<2xi64>
    %0 = stablehlo.get_dimension_size %arg0, dim = 0 : (tensor<?x?xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %2 = stablehlo.reshape %1 : (tensor<i64>) -> tensor<1xi64>
    %c_0 = stablehlo.constant dense<2> : tensor<1xi64>
    %3 = stablehlo.concatenate %2, %c_0, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %c_1 = stablehlo.constant dense<1> : tensor<2xi64>
    %4 = stablehlo.real_dynamic_slice %arg0, %c, %3, %c_1 : (tensor<?x?xf32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x2xf32>
    %c_2 = stablehlo.constant dense<[0, 2]> : tensor<2xi64>
    %c_3 = stablehlo.constant dense<-1> : tensor<i64>
    %5 = stablehlo.get_dimension_size %arg0, dim = 1 : (tensor<?x?xf32>) -> tensor<i32>
    %6 = stablehlo.convert %5 : (tensor<i32>) -> tensor<i64>
    %7 = stablehlo.add %c_3, %6 : tensor<i64>
    %8 = stablehlo.reshape %7 : (tensor<i64>) -> tensor<1xi64>
    %9 = stablehlo.concatenate %2, %8, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %10 = stablehlo.real_dynamic_slice %arg0, %c_2, %9, %c_1 : (tensor<?x?xf32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x?xf32>
    %c_4 = stablehlo.constant dense<0> : tensor<1xi64>
    %11 = stablehlo.concatenate %c_4, %8, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %12 = stablehlo.reshape %6 : (tensor<i64>) -> tensor<1xi64>
    %13 = stablehlo.concatenate %2, %12, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %14 = stablehlo.real_dynamic_slice %arg0, %11, %13, %c_1 : (tensor<?x?xf32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x1xf32>
    return %4, %10, %14 : tensor<?x2xf32>, tensor<?x?xf32>, tensor<?x1xf32>
  }
}
