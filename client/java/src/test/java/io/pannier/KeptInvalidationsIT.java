package io.pannier;

import static io.pannier.World.eventually;
import static io.pannier.World.unique;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;

import io.pannier.PannierException.Unavailable;
import io.pannier.PannierException.Unreachable;
import java.io.IOException;
import java.util.Optional;
import java.util.stream.IntStream;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;

class KeptInvalidationsIT {
  private final World.Absent absent = new World.Absent();
  @AutoClose private final PannierClient cutOff = absent.client();
  @AutoClose private final PannierClient witness = PannierClient.create();
  private final Namespace<String> seen = witness.namespace("kept", Codec.text());
  private final String key = unique();

  KeptInvalidationsIT() {
    seen.getOrLoad(key, unused -> "old");
  }

  @Test
  void theyOutliveTheirClient() throws IOException {
    assertThrows(Unreachable.class, () -> cutOff.namespace("kept").invalidate(key));
    cutOff.close();
    absent.arrive();
    eventually(() -> seen.get(key).isEmpty());
  }

  @Test
  void anotherClientOfTheProcessSendsThemBeforeItReads() throws IOException {
    assertThrows(Unreachable.class, () -> cutOff.namespace("kept").invalidate(key));
    absent.arrive();
    try (var other = absent.client()) {
      assertEquals(Optional.empty(), other.namespace("kept").get(key));
    }
  }

  @Test
  void aBadNameDoesNotTakeTheOthersWithIt() throws IOException {
    assertThrows(Unreachable.class, () -> cutOff.namespace("kept").invalidate("", key));
    assertThrows(Unreachable.class, () -> cutOff.namespace("unknown").invalidate(key));
    absent.arrive();
    assertEquals(Optional.empty(), cutOff.namespace("kept").get(key));
  }

  @Test
  void pastTheBoundTheirNamespacesCopiesAreDropped() throws IOException {
    String[] many = IntStream.range(0, 40_000).mapToObj(String::valueOf).toArray(String[]::new);
    assertThrows(Unreachable.class, () -> cutOff.namespace("kept").invalidate(many));
    absent.arrive();
    assertEquals(Optional.empty(), cutOff.namespace("kept").get(key));
  }

  @Test
  void oneThatRedisNeverGotHoldsNoReadUp() {
    try (var client = World.sidecar("WITHOUT_REDIS").build()) {
      var texts = client.namespace("default", Codec.text());
      assertThrowsExactly(Unavailable.class, () -> texts.invalidate(key));
      assertEquals(Optional.empty(), texts.get(key));
    }
  }
}
