// Stands where a profiler would: it is ROCTx's library, and a tool that NVTX attaches to. Each call is a line in the
// file that LISTENER_LOG names.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOTE(...)                                   \
  do {                                              \
    FILE* log = fopen(getenv("LISTENER_LOG"), "a"); \
    fprintf(log, __VA_ARGS__);                      \
    fclose(log);                                    \
  } while (0)

static int depth;

int roctxRangePushA(const char* message) {
  NOTE("roctx push %s\n", message);
  return depth++;
}

int roctxRangePop(void) {
  NOTE("roctx pop\n");
  return --depth;
}

// The numbers and layouts below are NVTX 3's binary interface.
enum { CALLBACKS = 1, CORE2 = 5, PUSH = 4, POP = 5, REGISTER_STRING = 10, CREATE_DOMAIN = 12, INT64_PAYLOAD = 2 };

struct Attributes {
  uint16_t version, size;
  uint32_t category, color_type, color, payload_type, reserved;
  int64_t payload;
  int32_t message_type;
  const char* message;
};

struct Callbacks {
  size_t size;
  int (*functions_of)(int module, void**** table, unsigned* size);
};

static char* create_domain(const char* name) { return strdup(name); }

static char* register_string(const char* domain, const char* text) { return strdup(text); }

static int push(const char* domain, const struct Attributes* range) {
  if (range->payload_type == INT64_PAYLOAD) {
    NOTE("nvtx %s push %s size=%lld\n", domain, range->message, (long long)range->payload);
  } else {
    NOTE("nvtx %s push %s\n", domain, range->message);
  }
  return 0;
}

static int pop(const char* domain) {
  NOTE("nvtx %s pop\n", domain);
  return 0;
}

int InitializeInjectionNvtx2(const struct Callbacks* (*export_table)(uint32_t)) {
  void*** table;
  unsigned size;
  if (!export_table(CALLBACKS)->functions_of(CORE2, &table, &size)) return 0;
  *table[CREATE_DOMAIN] = create_domain;
  *table[REGISTER_STRING] = register_string;
  *table[PUSH] = push;
  *table[POP] = pop;
  return 1;
}
