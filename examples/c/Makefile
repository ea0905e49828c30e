# `make` runs the digits model from C. `make tokens` downloads SmolLM2-135M, and generates with it.
LOWFP ?= lowfp
RECIPE ?= e4m3
LM ?= hf:HuggingFaceTB/SmolLM2-135M-Instruct
LM_RECIPE ?= int8+int8
# "The capital of France is", in SmolLM2's vocabulary.
PROMPT ?= 504 3575 282 4649 314
BUILD ?= build
CFLAGS ?= -O2 -Wall -Wextra

.PHONY: digits tokens clean

digits: $(BUILD)/classify
	$(BUILD)/classify $(BUILD)/digits.weights

tokens: $(BUILD)/generate
	$(BUILD)/generate $(BUILD)/lm.weights 12 $(PROMPT)

$(BUILD)/digits.o: ../digits.onnx
	$(LOWFP) build $< --recipe $(RECIPE) --name digits -o $(BUILD)

$(BUILD)/lm.o:
	$(LOWFP) build $(LM) --recipe $(LM_RECIPE) --name lm -o $(BUILD)

$(BUILD)/classify: classify.c $(BUILD)/digits.o
	$(CC) $(CFLAGS) -I$(BUILD) $^ -pthread -lm -o $@

$(BUILD)/generate: generate.c $(BUILD)/lm.o
	$(CC) $(CFLAGS) -I$(BUILD) $^ -pthread -lm -o $@

clean:
	rm -rf build
