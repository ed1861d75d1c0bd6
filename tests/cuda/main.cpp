// Runs one call of csrc/cuda on the emulator. Each tensor is a file, which is read into an
// allocation of exactly its size and written back afterwards; "-" is a null pointer.
#include <fstream>
#include <iterator>
#include <map>
#include <string>

#include "emulator.h"
// The kernels themselves, after the names that they need.
#include "cuda/deep_thinking.cu"

using namespace imr;

char** next_word;
std::map<std::string, std::vector<char>> files;

int number() { return atoi(*next_word++); }

struct Tensor {
  template <class T>
  operator T*() const {
    const std::string name = *next_word++;
    if (name == "-") return nullptr;
    std::ifstream file(name, std::ios::binary | std::ios::ate);
    std::vector<char>& data = files[name] = std::vector<char>(file.tellg());
    file.seekg(0).read(data.data(), data.size());
    return reinterpret_cast<T*>(data.data());
  }
};

cuda::Filter filter() { return {Tensor{}, number(), number()}; }
cuda::Place place() { return {number(), static_cast<uintptr_t>(number()), number() != 0}; }

int main(int, char** words) {
  next_word = words + 2;
  const Images images{number(), number(), number()};
  if (std::string(words[1]) == "conv") {
    const cuda::Conv conv{images, filter(), Tensor{}, Tensor{}, Tensor{}, number() != 0};
    cuda::conv(conv, place());
  } else {
    const cuda::DtRun run{
        images,   {filter(), filter(), filter(), filter(), filter(), filter(), filter(), filter()},
        Tensor{}, Tensor{},
        Tensor{}, {Tensor{}, Tensor{}, Tensor{}, Tensor{}, Tensor{}},
        number()};
    cuda::run_dt(run, place());
  }
  for (const auto& [name, data] : files)
    std::ofstream(name, std::ios::binary).write(data.data(), data.size());
}
