/* Usage: host.exe SCENARIO. Loads the plugin, and fails or hangs if the library misbehaves. */
#include <stdio.h>
#include <string.h>
#include <windows.h>
/* It needs windows.h first. */
#include <tlhelp32.h>

static void expect(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "expected %s\n", what);
  exit(1);
}

static HMODULE load(void) {
  const HMODULE plugin = LoadLibraryA("libplugin.dll");
  expect(plugin != NULL, "the plugin to load");
  return plugin;
}

static int call(HMODULE plugin, const char* name) {
  return ((int (*)(void))GetProcAddress(plugin, name))();
}

static int count_threads(void) {
  const HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  THREADENTRY32 thread = {.dwSize = sizeof thread};
  int count = 0;
  for (BOOL more = Thread32First(snapshot, &thread); more; more = Thread32Next(snapshot, &thread))
    count += thread.th32OwnerProcessID == GetCurrentProcessId();
  CloseHandle(snapshot);
  return count;
}

/* Of the threads that each round starts, only the process-wide context's one worker stays. */
static void unload_right_after_calls(void) {
  const int before = count_threads();
  for (int round = 0; round < 20; ++round) {
    const HMODULE plugin = load();
    expect(call(plugin, "attend"), "the right result");
    if (round == 0) expect(count_threads() > before + 1, "workers to start");
    FreeLibrary(plugin);
  }
  while (count_threads() > before + 1) Sleep(10);
}

int main(int argc, char** argv) {
  const char* scenario = argc == 2 ? argv[1] : "";
  SetEnvironmentVariableA("CUSTOM_SDPA_THREADS", "2");
  if (strcmp(scenario, "unload") == 0) {
    unload_right_after_calls();
  } else if (strcmp(scenario, "exit") == 0) {
    expect(call(load(), "attend"), "the right result");
  } else if (strcmp(scenario, "environment") == 0) {
    SetEnvironmentVariableA("CUSTOM_SDPA_THREADS", " 5\t");
    expect(call(load(), "default_threads") == 5, "5 threads");
  } else {
    expect(strcmp(scenario, "affinity") == 0, "unload, exit, environment or affinity");
    DWORD_PTR cores = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &cores, &all);
    expect(SetProcessAffinityMask(GetCurrentProcess(), cores & -cores), "one core to be granted");
    SetEnvironmentVariableA("CUSTOM_SDPA_THREADS", NULL);
    expect(call(load(), "default_threads") == 1, "1 thread");
  }
  printf("%s: right\n", scenario);
  return 0;
}
