package io.pannier;

import static io.pannier.World.unique;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.ObjectMapper;
import io.grpc.Context;
import io.grpc.TlsChannelCredentials;
import io.pannier.PannierException.CodecFailure;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.LimitExceeded;
import io.pannier.PannierException.PartialResult;
import io.pannier.PannierException.Unauthenticated;
import java.io.File;
import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CancellationException;
import java.util.concurrent.FutureTask;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;

/** What is Java's own. The conformance suite has what all clients share. */
class CallsIT {
  @AutoClose private final PannierClient client = PannierClient.create();
  private final Namespace<String> texts = client.namespace("default", Codec.text());
  private final Namespace<byte[]> bytes = client.namespace("default");
  private final String key = unique();

  @Test
  void aValueThatWouldNotComeBackEqualIsRefused() {
    var json = new ObjectMapper();
    Codec<Object> codec = Codec.of(json::writeValueAsBytes, b -> json.readValue(b, Object.class));
    var objects = client.namespace("default", codec);
    objects.set(key, Map.of("1", "secret"));
    var error = assertThrows(CodecFailure.class, () -> objects.set(key, Map.of(1, "secret")));
    assertFalse(error.getMessage().contains("secret"));
    assertThrows(CodecFailure.class, () -> texts.set(key, "\ud800"));
    assertEquals(Optional.of(Map.of("1", "secret")), objects.get(key));
  }

  @Test
  void aValueThatDoesNotDecodeFailsOnlyItsKey() {
    bytes.set(key, new byte[] {-1});
    texts.set(key + 2, "good");
    assertThrows(CodecFailure.class, () -> texts.get(key));
    var partial = assertThrows(PartialResult.class, () -> texts.getMany(List.of(key, key + 2)));
    assertEquals(Map.of(key + 2, "good"), partial.found());
    assertInstanceOf(CodecFailure.class, partial.failures().get(key));
  }

  @Test
  void aReplacedValueLeavesNoNearCopy() {
    bytes.set(key, new byte[] {-1});
    World.eventually(() -> bytes.get(key).isPresent() && client.stats().nearHits() > 0);
    assertEquals(Optional.of("loaded"), texts.getOrLoad(key, same -> "loaded"));
    assertEquals(Optional.of("loaded"), texts.get(key));
  }

  @Test
  void withNoSidecarACallerDoesNotTakeALoadOfAnotherCodec() throws Exception {
    try (var cutOff = new World.Absent().client()) {
      var other =
          new FutureTask<>(
              () -> cutOff.namespace("default", Codec.text()).getOrLoad(key, same -> "own"));
      var waiter = new Thread(other);
      cutOff
          .namespace("default")
          .getOrLoad(
              key,
              same -> {
                waiter.start();
                World.eventually(
                    () ->
                        cutOff.stats().fallbacks() == 2
                            && waiter.getState() == Thread.State.TIMED_WAITING);
                return new byte[] {-1};
              });
      assertEquals(Optional.of("own"), other.get());
    }
  }

  @Test
  void aBatchLoaderMayAskForItsOwnKeys() {
    Map<String, String> found =
        texts.getOrLoadMany(
            List.of(key, key + 2),
            keys ->
                Map.of(
                    key,
                    texts.getOrLoad(key, WriteOptions.tagged(key), same -> "inner").orElseThrow()));
    assertEquals(Map.of(key, "inner"), found);
    texts.invalidate(Invalidation.ofTags(key));
    assertEquals(Optional.empty(), texts.get(key));
  }

  @Test
  void anOptionThatDoesNotApplyIsRefused() {
    var original = WriteOptions.DEFAULT.withAuthoritative(true);
    assertThrows(InvalidRequest.class, () -> texts.getOrLoad(key, original, same -> ""));
    var readers = WriteOptions.DEFAULT.withAsOf(1);
    assertThrows(InvalidRequest.class, () -> texts.add(key, "", readers));
    assertThrows(InvalidRequest.class, () -> texts.set(key, "", readers, texts.moment()));
  }

  @Test
  void changingAReturnedArrayChangesNoCopy() {
    // A large value takes another way to its codec.
    for (int size : new int[] {1, 100_000}) {
      bytes.set(key + size, new byte[size]);
      for (int read = 0; read < 3; read++) {
        byte[] value = bytes.get(key + size).orElseThrow();
        assertArrayEquals(new byte[size], value);
        value[0] = 2;
      }
    }
  }

  @Test
  void aKeyWithALoneSurrogateIsNotTakenForAnother() {
    texts.set(key + "?", "another key's");
    assertThrows(InvalidRequest.class, () -> texts.get(key + "\ud800"));
    assertThrows(InvalidRequest.class, () -> texts.getMany(List.of(key + "\ud800")));
    assertThrows(InvalidRequest.class, () -> texts.set(key + "\ud800", ""));
  }

  @Test
  void whatFitsNoMessageIsRefusedAndHarmsNothing() {
    String huge = "k".repeat(5 << 20);
    assertThrows(InvalidRequest.class, () -> texts.get(huge));
    assertThrows(InvalidRequest.class, () -> texts.invalidate(huge));
    assertThrows(InvalidRequest.class, () -> client.namespace(huge).get(key));
    assertThrows(LimitExceeded.class, () -> texts.set(key, huge));
    assertTrue(texts.getOrLoad(key, unused -> huge).orElseThrow().equals(huge));
    assertEquals(Optional.of("small"), texts.getOrLoad(key, unused -> "small"));
  }

  @Test
  void aWritersSetThatWasOvertakenOnlyInvalidates() {
    Lookup<String> miss = texts.lookup(key);
    long moment = texts.moment();
    texts.set(key, "newer");
    assertFalse(texts.set(key, "older", WriteOptions.DEFAULT, moment).applied());
    assertFalse(miss.set("older", WriteOptions.DEFAULT).applied());
    assertEquals(Optional.empty(), texts.get(key));
  }

  @Test
  void aFillIsStoredOnlyIfNothingChangedSinceItsMiss() {
    Lookup<String> slow = texts.lookup(key);
    texts.invalidate(key);
    assertTrue(texts.lookup(key).fill("new", WriteOptions.DEFAULT).applied());
    assertFalse(slow.fill("old", WriteOptions.DEFAULT).applied());
    assertEquals(Optional.of("new"), texts.get(key));
  }

  @Test
  void aTokenReadsAWriteOnAnotherPod() {
    try (var neighbour = World.sidecar("NEIGHBOUR").build()) {
      for (String value : List.of("first", "second", "third")) {
        String token = texts.set(key, value).consistencyToken();
        assertEquals(
            Optional.of(value), neighbour.namespace("default", Codec.text()).get(key, token));
      }
    }
  }

  @Test
  void aLoadersCheckedExceptionComesThroughUnchanged() {
    var failure = new IOException();
    Loader<String, IOException> failing =
        unused -> {
          throw failure;
        };
    assertSame(failure, assertThrows(IOException.class, () -> texts.getOrLoad(key, failing)));
    assertEquals(Optional.of("next"), texts.getOrLoad(key, unused -> "next"));
  }

  @Test
  void aLoaderMayAskForItsOwnKeyAndTheInnerTagsHold() {
    Loader<String, RuntimeException> outer =
        same -> texts.getOrLoad(same, WriteOptions.tagged(key), unused -> "inner").orElseThrow();
    assertEquals(Optional.of("inner"), texts.getOrLoad(key, outer));
    assertEquals(Optional.of("inner"), texts.get(key));
    texts.invalidate(Invalidation.ofTags(key));
    assertEquals(Optional.empty(), texts.get(key));
  }

  @Test
  void anEndlessCycleOfLoadsEndsAtOnce() {
    assertThrows(InvalidRequest.class, () -> loadForever(key));
    assertEquals(Optional.of("next"), texts.getOrLoad(key, unused -> "next"));
  }

  private String loadForever(String same) {
    return texts.getOrLoad(same, this::loadForever).orElseThrow();
  }

  @Test
  void anInterruptedCallerLeavesNoLeaseBehind() {
    var unused = texts.get(key);
    for (int index = 0; index < 100; index++) {
      Thread.currentThread().interrupt();
      try {
        texts.getOrLoad(key + index, same -> "loaded");
      } catch (CancellationException expected) {
        // The answer may win the race with the interrupt, and then there is no exception.
      }
      assertTrue(Thread.interrupted());
      assertEquals(Optional.of("loaded"), texts.getOrLoad(key + index, same -> "loaded"));
    }
  }

  @Test
  void theEndOfTheCallersOwnRpcCancelsNothing() {
    try (var context = Context.current().withCancellation()) {
      context.cancel(null);
      context.run(() -> texts.getOrLoad(key, unused -> "loaded"));
    }
    assertEquals(Optional.of("loaded"), texts.get(key));
  }

  @Test
  void threadsThatShareTheStreamEachGetTheirOwnAnswers() throws Exception {
    try (var direct = PannierClient.builder().nearCacheBytes(0).build()) {
      var shared = direct.namespace("default", Codec.text());
      World.together(
          32,
          () -> {
            String own = unique();
            for (int read = 0; read < 50; read++) {
              assertEquals(Optional.of(own), shared.getOrLoad(own, same -> same));
            }
            return null;
          });
    }
  }

  @Test
  void everyNearHitIsReportedByTheTimeOfClose() {
    var counted = client.namespace("counted", Codec.text());
    counted.set(key, "value");
    for (int read = 0; read < 100; read++) {
      assertEquals(Optional.of("value"), counted.get(key));
    }
    client.close();
    assertThrows(IllegalStateException.class, () -> counted.get(key));
  }

  @Test
  void aGuardedSidecarTakesTlsAndTheToken() throws IOException {
    var tls =
        TlsChannelCredentials.newBuilder().trustManager(new File(System.getenv("CA"))).build();
    try (var good = World.sidecar("GUARDED").tls(tls).token(System.getenv("TOKEN")).build();
        var bad = World.sidecar("GUARDED").tls(tls).token("wrong").build()) {
      assertEquals(Optional.empty(), good.namespace("default").get(key));
      assertThrows(Unauthenticated.class, () -> bad.namespace("default").get(key));
    }
  }

  @Test
  void aMalformedAddressIsRefusedAtOnce() {
    for (String address : List.of("", "localhost", "unix://", "http://a:1", "a:70000", "::1:80")) {
      var builder = PannierClient.builder().address(address);
      assertThrows(IllegalArgumentException.class, builder::build, address);
    }
  }
}
