// Each feature of the general entry point, as a seeded change to a case.
#pragma once

#include "support/case.h"

namespace sdpa_test {

struct Feature {
  const char* name;
  void (*add)(Case&, Random&);
};

// In an order in which any subset can be added.
const std::vector<Feature>& Features();

// Adds each feature with the given probability.
void AddSomeFeatures(Case& spec, double probability, Random& random);

// A small case of any type, size and layout, with no features.
Case AnyShape(Random& random);

}  // namespace sdpa_test
