#include <unistd.h>

#include <iostream>

#include "simulator/command.h"

int main(int argc, char** argv) {
  return dtr::simulator::run_command(argc, argv,
                                     {std::cout, std::cerr, isatty(STDERR_FILENO) != 0});
}
