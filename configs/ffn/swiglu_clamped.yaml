# gpt-oss's SwiGLU, clamped at 7.
name: swiglu_clamped
