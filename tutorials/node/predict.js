// Predicts from the model.onnx that fit.py has written, with no Python.

const { InferenceSession, Tensor } = require("onnxruntime-web");

async function main() {
  const session = await InferenceSession.create("model.onnx");
  const points = [[160, 10], [200, 45], [240, 30]];
  const X = new Tensor("float64", points.flat(), [points.length, 2]);
  const { mean, variance } = await session.run({ X });
  points.forEach((point, i) => {
    const sd = Math.sqrt(variance.data[i]);
    console.log(`[${point.join(", ")}]: ${mean.data[i].toFixed(9)} +- ${sd.toFixed(9)}`);
  });
}

main();
