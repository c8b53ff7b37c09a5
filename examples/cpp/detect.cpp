// Detects the objects in an image with a model from `tokencut export --onnx`, without Python.
//
//   detect MODEL.onnx IMAGE
//
// It prints a line of JSON for each object. docs/deploy.md says how to build it.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#define STB_IMAGE_IMPLEMENTATION
#include <stb_image.h>

// Row-major RGB with no padding: the layout of a continuous cv::Mat after conversion from BGR.
struct Frame {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;
};

struct Object {
  float left, top, right, bottom;  // in pixels; right and bottom are exclusive
  float confidence;
  float area;  // the fraction of the frame that the mask covers
};

std::string format_size(int64_t width, int64_t height) {
  return std::to_string(width) + "x" + std::to_string(height);
}

// Construct it once, and call it for each frame.
class TokenCut {
 public:
  explicit TokenCut(const char* model_path)
      : session_(environment_, model_path, Ort::SessionOptions()) {
    environment_.DisableTelemetryEvents();
    shape_ = session_.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
    if (shape_.size() != 4 || shape_[0] != 1 || shape_[3] != 3) {
      throw std::runtime_error(
          "the model's input must be (1, H, W, 3): export it with no --batch or --channels-first");
    }
  }

  std::vector<Object> operator()(Frame& frame) {
    if (frame.height != shape_[1] || frame.width != shape_[2]) {
      throw std::runtime_error("the model takes " + format_size(shape_[2], shape_[1]) +
                               " frames: export it with --frame " +
                               format_size(frame.width, frame.height));
    }
    const auto memory_info = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto input = Ort::Value::CreateTensor(memory_info, frame.rgb.data(), frame.rgb.size(),
                                                shape_.data(), shape_.size());
    const char* input_names[] = {"frames"};
    const char* output_names[] = {"boxes", "scores", "masks"};
    const auto results = session_.Run(Ort::RunOptions(), input_names, &input, 1, output_names, 3);

    const float* boxes = results[0].GetTensorData<float>();
    const float* scores = results[1].GetTensorData<float>();
    const float* masks = results[2].GetTensorData<float>();
    const auto mask_shape = results[2].GetTensorTypeAndShapeInfo().GetShape();
    const int64_t slot_count = mask_shape[1];
    const int64_t cell_count = mask_shape[2] * mask_shape[3];

    // Scores are in descending order, and are 0 in unused slots.
    std::vector<Object> objects;
    for (int64_t i = 0; i < slot_count && scores[i] > 0; ++i) {
      const float* box = boxes + 4 * i;
      const float* mask = masks + cell_count * i;
      const float area = std::count_if(mask, mask + cell_count, [](float cell) { return cell > 0; });
      objects.push_back({box[0], box[1], box[2], box[3], scores[i], area / cell_count});
    }
    return objects;
  }

 private:
  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR, "tokencut"};
  Ort::Session session_;
  std::vector<int64_t> shape_;  // batch, height, width, 3
};

// Returns the pixels as stored: stb_image does not apply the EXIF orientation.
Frame read_image(const std::string& path) {
  Frame frame;
  uint8_t* pixels = stbi_load(path.c_str(), &frame.width, &frame.height, nullptr, 3);
  if (!pixels) throw std::runtime_error("cannot read " + path + ": " + stbi_failure_reason());
  frame.rgb.assign(pixels, pixels + size_t{3} * frame.width * frame.height);
  stbi_image_free(pixels);
  return frame;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fprintf(stderr, "usage: %s MODEL.onnx IMAGE\n", argv[0]);
    return 2;
  }
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);  // recent releases enable it by default
  try {
    Frame frame = read_image(argv[2]);
    TokenCut cut(argv[1]);
    for (const Object& object : cut(frame)) {
      std::printf("{\"xyxy\": [%g, %g, %g, %g], \"confidence\": %.4f, \"area\": %.4f}\n",
                  object.left, object.top, object.right, object.bottom, object.confidence,
                  object.area);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
