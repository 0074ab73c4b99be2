MLOWER ?= mlower
MODEL = ../models/digits.json
DATA = ../data/digits-train.safetensors

classify: classify.c libdigits.a
	$(CC) $(CFLAGS) classify.c libdigits.a $(LDFLAGS) -pthread -lm -ldl -o $@

# This also writes digits.h.
libdigits.a: digits.safetensors
	"$(MLOWER)" build $(MODEL) --emit lib --set batch=1 --embed $< -o $@ --depfile digits.d

# Weights usually come from elsewhere. Here the build trains its own, which takes a moment.
digits.safetensors: $(MODEL) $(DATA)
	"$(MLOWER)" run $(MODEL) train --data $(DATA) --epochs 10 --shuffle --save $@

clean:
	rm -f classify libdigits.a digits.h digits.d digits.safetensors

.PHONY: clean
-include digits.d
