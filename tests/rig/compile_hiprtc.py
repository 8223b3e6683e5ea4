"""`python compile_hiprtc.py LIBRARY OPTION...`: compile standard input with hipRTC, to standard output."""

import ctypes
import sys

hiprtc = ctypes.CDLL(sys.argv[1])
program, size = ctypes.c_void_p(), ctypes.c_size_t()
options = [option.encode() for option in sys.argv[2:]]
hiprtc.hiprtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"kernel.cu", 0, None, None)
failed = hiprtc.hiprtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
what = "ProgramLog" if failed else "Code"
getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
result = ctypes.create_string_buffer(size.value)
getattr(hiprtc, f"hiprtcGet{what}")(program, result)
(sys.stderr if failed else sys.stdout).buffer.write(result.raw)
sys.exit(bool(failed))
