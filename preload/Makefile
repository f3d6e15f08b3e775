# Needs neither CUDA nor Slurm. `colo setup` builds it with the same options.
LIBDIR ?= /usr/local/lib/slurm
OUT ?= colo-preload.so
CFLAGS ?= -O2 -fstack-protector-strong
LDFLAGS ?= -Wl,-z,relro
WARNINGS = -Wall -Wextra -Werror
SOURCES = $(wildcard *.c)

$(OUT): $(SOURCES) $(wildcard *.h) exports.map
	$(CC) -shared -fPIC $(WARNINGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $(SOURCES) \
		-Wl,--version-script=exports.map,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0

install: $(OUT)
	install -D -m 644 $(OUT) $(DESTDIR)$(LIBDIR)/colo-preload.so

uninstall:
	rm -f $(DESTDIR)$(LIBDIR)/colo-preload.so

clean:
	rm -f $(OUT)

.PHONY: install uninstall clean
