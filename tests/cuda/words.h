// Reads a call's arguments from the command line. Each tensor is a file, which is read into an
// allocation of exactly its size and written back afterwards; "-" is a null pointer.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "cuda/api.h"

inline char** next_word;
inline std::vector<std::pair<const char*, std::vector<char>>> files;

inline int number() { return atoi(*next_word++); }

struct Tensor {
  template <class T>
  operator T*() const {
    const char* name = *next_word++;
    if (!strcmp(name, "-")) return nullptr;
    FILE* file = fopen(name, "rb");
    fseek(file, 0, SEEK_END);
    std::vector<char>& data = files.emplace_back(name, std::vector<char>(ftell(file))).second;
    rewind(file);
    if (fread(data.data(), 1, data.size(), file) != data.size()) abort();
    fclose(file);
    return reinterpret_cast<T*>(data.data());
  }
};

inline imr::Images images() { return {number(), number(), number()}; }
inline imr::DtReadout readout() {
  return {Tensor{}, Tensor{}, Tensor{}, Tensor{}, Tensor{}, Tensor{}, Tensor{}, Tensor{}};
}
inline imr::cuda::Place place() {
  return {number(), static_cast<uintptr_t>(number()), number() != 0};
}

inline void write_tensors() {
  for (const auto& [name, data] : files) {
    FILE* file = fopen(name, "r+b");
    fwrite(data.data(), 1, data.size(), file);
    fclose(file);
  }
}
