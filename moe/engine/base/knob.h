#pragma once
#include <cstdlib>
#include <string>
inline double knob(const char* name, double usual) { const char* v = getenv((std::string("KNOB_") + name).c_str()); return v ? atof(v) : usual; }
