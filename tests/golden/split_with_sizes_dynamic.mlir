module {
  func.func @main(
    %arg0: tensor<?x?xf32> {fxhlo.name = "args_0", fxhlo.role = "input", fxhlo.shape = "[batch, length]"}
  ) -> (
    tensor<?x2xf32> {fxhlo.name = "output.0", fxhlo.role = "output", fxhlo.shape = "[batch, 2]"},
    tensor<?x?xf32> {fxhlo.name = "output.1", fxhlo.role = "output", fxhlo.shape = "[batch, length - 3]"},
    tensor<?x1xf32> {fxhlo.name = "output.2", fxhlo.role = "output", fxhlo.shape = "[batch, 1]"}
  ) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %c = stablehlo.constant dense<0> : tensor<2xi64>
    %c_0 = stablehlo.constant dense<0> : tensor<1xi64>
    %c_1 = stablehlo.constant dense<2> : tensor<i64>
    %c_2 = stablehlo.constant dense<-1> : tensor<i64>
    %0 = stablehlo.get_dimension_size %arg0, dim = 1 : (tensor<?x?xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %2 = stablehlo.multiply %c_2, %1 : tensor<i64>
    %3 = stablehlo.add %c_1, %2 : tensor<i64>
    %4 = stablehlo.reshape %3 : (tensor<i64>) -> tensor<1xi64>
    %5 = stablehlo.concatenate %c_0, %4, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %6 = stablehlo.dynamic_pad %arg0, %cst, %c, %5, %c : (tensor<?x?xf32>, tensor<f32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x2xf32>
    %7 = stablehlo.pad %arg0, %cst, low = [0, -2], high = [0, -1], interior = [0, 0] : (tensor<?x?xf32>, tensor<f32>) -> tensor<?x?xf32>
    %c_3 = stablehlo.constant dense<1> : tensor<i64>
    %8 = stablehlo.add %c_3, %2 : tensor<i64>
    %9 = stablehlo.reshape %8 : (tensor<i64>) -> tensor<1xi64>
    %10 = stablehlo.concatenate %c_0, %9, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %11 = stablehlo.dynamic_pad %arg0, %cst, %10, %c, %c : (tensor<?x?xf32>, tensor<f32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x1xf32>
    return %6, %7, %11 : tensor<?x2xf32>, tensor<?x?xf32>, tensor<?x1xf32>
  }
}
