// Serves a patched model from C++: loads the plugin library, deserialises the engine, creates a context for
// every profile, and runs each away from its opt shape.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct Logger : nvinfer1::ILogger {
    void log(Severity severity, char const* message) noexcept override {
        if (severity <= Severity::kERROR) std::cerr << "TensorRT: " << message << '\n';
    }
};

void require(bool condition, std::string const& action) {
    if (!condition) throw std::runtime_error("cannot " + action);
}

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <typename T>
std::vector<T> readFile(std::string const& path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    require(file.good(), "read " + path);
    std::vector<T> data(static_cast<size_t>(file.tellg()) / sizeof(T));
    file.seekg(0).read(reinterpret_cast<char*>(data.data()), data.size() * sizeof(T));
    return data;
}

std::shared_ptr<void> allocate(size_t bytes) {
    void* address = nullptr;
    check(cudaMalloc(&address, bytes));
    return {address, cudaFree};
}

// The model's output has the shape of its input.
std::vector<float> infer(nvinfer1::IExecutionContext& context, nvinfer1::Dims const& shape,
                         std::vector<float> const& x, cudaStream_t stream) {
    size_t const bytes = x.size() * sizeof(float);
    auto const input = allocate(bytes), output = allocate(bytes);
    require(context.setInputShape("x", shape), "set the input's shape");
    require(context.setTensorAddress("x", input.get()) && context.setTensorAddress("y", output.get()), "bind x and y");

    std::vector<float> y(x.size());
    check(cudaMemcpyAsync(input.get(), x.data(), bytes, cudaMemcpyHostToDevice, stream));
    require(context.enqueueV3(stream), "run the engine");
    check(cudaMemcpyAsync(y.data(), output.get(), bytes, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return y;
}

double relativeError(std::vector<float> const& actual, std::vector<float> const& expected) {
    double difference = 0, norm = 0;
    for (size_t index = 0; index < expected.size(); ++index) {
        difference += std::pow(actual.at(index) - expected[index], 2);
        norm += std::pow(expected[index], 2);
    }
    return std::sqrt(difference / norm);
}

bool serve(std::string const& library, std::string const& engineFile) {
    // The one line that a plugin barrier adds to a program. Loading the library registers the plugin.
    if (!dlopen(library.c_str(), RTLD_NOW)) throw std::runtime_error(dlerror());

    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream));
    // Declared in this order so that the contexts are destroyed first, then the engine, then the runtime.
    Logger logger;
    std::unique_ptr<nvinfer1::IRuntime> const runtime(nvinfer1::createInferRuntime(logger));
    require(runtime != nullptr, "create the runtime");
    auto const plan = readFile<char>(engineFile);
    std::unique_ptr<nvinfer1::ICudaEngine> const engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine != nullptr, "deserialise " + engineFile);

    std::vector<std::unique_ptr<nvinfer1::IExecutionContext>> contexts;
    for (int profile = 0; profile < engine->getNbOptimizationProfiles(); ++profile) {
        contexts.emplace_back(engine->createExecutionContext());
        require(contexts.back() && contexts.back()->setOptimizationProfileAsync(profile, stream),
                "create the context of profile " + std::to_string(profile));
    }

    bool allRight = true;
    for (int profile = 0; profile < engine->getNbOptimizationProfiles(); ++profile) {
        auto const x = readFile<float>("x" + std::to_string(profile) + ".bin");
        auto const expected = readFile<float>("y" + std::to_string(profile) + ".bin");
        nvinfer1::Dims const opt = engine->getProfileShape("x", profile, nvinfer1::OptProfileSelector::kOPT);
        nvinfer1::Dims shape = opt;
        shape.d[0] = static_cast<int>(x.size() / opt.d[1]);
        double const error = relativeError(infer(*contexts[profile], shape, x, stream), expected);
        bool const right = error < 1e-4;
        std::cout << "profile " << profile << ", batch " << shape.d[0] << " (opt " << opt.d[0] << "): error " << error
                  << (right ? ", right\n" : ", WRONG\n");
        allRight &= right;
    }
    check(cudaStreamDestroy(stream));
    return allRight;
}

}  // namespace

int main(int count, char** arguments) {
    if (count != 3) {
        std::cerr << "usage: " << arguments[0] << " LIBRARY ENGINE\n";
        return 2;
    }
    try {
        return serve(arguments[1], arguments[2]) ? 0 : 1;
    } catch (std::exception const& error) {
        std::cerr << "Error: " << error.what() << '\n';
        return 1;
    }
}
